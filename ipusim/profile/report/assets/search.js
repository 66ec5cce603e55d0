// What a filter's text finds.

const dotted = (path) => `.${path.replaceAll("/", ".")}.`;

/** The test for a word that names a module: by its whole path, or else by whole parts, such as h.1. */
function moduleTest(word, modules) {
  const name = dotted(word.replace(/^[./]|[./]$/g, ""));
  if (name === dotted("")) return undefined;
  const tests = [(module) => dotted(module).startsWith(name), (module) => dotted(module).includes(name)];
  return tests.find((test) => modules.some(test));
}

/** The test for a word anywhere in a text, in any case. A number is whole: layer1 is not in layer10. */
function textTest(word) {
  const pattern = new RegExp(word.replace(/\W/g, "\\$&").replace(/\d$/, "$&(?!\\d)"), "i");
  return (text) => pattern.test(text);
}

/**
 * The rows that match every word. A module's name finds the rows of that module and of those in it, alone.
 * `modules` are all that a word could name, if the rows may lack some.
 */
function search(rows, query, { text, module, modules = module ? [...new Set(rows.map(module))] : [] }) {
  const tests = query.split(/\s+/).map((word) => {
    const [isInModule, isInText] = [moduleTest(word, modules), textTest(word)];
    return isInModule ? (row) => isInModule(module(row)) : (row) => isInText(text(row).join("\n"));
  });
  return rows.filter((row) => tests.every((test) => test(row)));
}
