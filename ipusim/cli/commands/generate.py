"""`ipusim generate`."""

import json
from dataclasses import asdict
from typing import Any

import click

from ipusim.cli.flags import ModelCommand, keywords_of, on_a_model
from ipusim.cli.prompts import Prompts
from ipusim.cli.summary import print_rates, system_of
from ipusim.cli.terminal import console, plain, working
from ipusim.compiler.options import Options
from ipusim.decoder import Decoder, open_decoder


@click.command(cls=ModelCommand)
@click.option("--prompt", "texts", multiple=True, metavar="TEXT", help="Repeat it for a batch.")
@click.option("--ids", multiple=True, metavar="N,N,...", help="A prompt as token ids, in place of --prompt.")
@click.option(
    "--max-new-tokens", type=click.IntRange(min=1), default=20, metavar="N", help="For each prompt."
)
@click.option("--temperature", type=float, help="Sample, keyed by --seed. [default: the likeliest token]")
@click.option("--top-k", type=int, metavar="N", help="Sample among the N likeliest tokens.")
@click.option(
    "--tokenizer",
    metavar="NAME",
    help="A Hugging Face name or folder. [default: the model's own, or the one beside its file]",
)
@click.option(
    "--stop", type=int, multiple=True, metavar="ID", help="End a text here. [default: the tokenizer's end]"
)
@click.option(
    "--mode", default="buffers", metavar="buffers|tiles", help="tiles simulates each tile's memory."
)
@click.option("--json", "as_json", is_flag=True, help="Print the tokens, texts and rates as JSON.")
@on_a_model
def command(
    model: str,
    texts: tuple[str, ...],
    ids: tuple[str, ...],
    max_new_tokens: int,
    temperature: float | None,
    top_k: int | None,
    tokenizer: str | None,
    stop: tuple[int, ...],
    mode: Any,
    as_json: bool,
    **typed: Any,
) -> None:
    """Continue a prompt with a language model, and predict its speed.

    Unless they are given, the lengths and the batch are just enough for the prompts and their new tokens.
    """
    keywords, source = keywords_of(typed), open_decoder(model)
    prompts = Prompts.of(model, texts, ids, tokenizer)
    options = Options.of(keywords | prompts.sizes(keywords, max_new_tokens))
    prompts, stop = prompts.filling((options.batch or 1) * options.replicas), stop or prompts.stop
    with working("generating"):
        decoder = Decoder(source, options)
        rows = decoder.generate(
            prompts.tokens, max_new_tokens, temperature=temperature, top_k=top_k, stop=stop, mode=mode
        )
        profile = decoder.profile(temperature=temperature, top_k=top_k)
    new = [_until_stop(row, stop) for row in rows.tolist()]
    written = prompts.continued(new)
    if as_json:
        result = {"prompt_tokens": prompts.tokens, "tokens": new, "texts": written}
        print(json.dumps(result | {"fits": profile.fits, "decoding": asdict(profile.decoding)}))
        return
    out = console()
    for text in written or (",".join(map(str, row)) for row in new):
        for line in text.expandtabs().split("\n"):
            out.print(plain(line), soft_wrap=True)
        out.print()
    out.print(
        plain(f"Predicted on {system_of(profile.decode)}, where it {profile.decode.verdict}"), style="bold"
    )
    print_rates(profile.decoding)


def _until_stop(row: list[int], stop: tuple[int, ...]) -> list[int]:
    return next((row[: index + 1] for index, token in enumerate(row) if token in stop), row)
