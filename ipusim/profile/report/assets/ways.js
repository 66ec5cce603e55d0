// The ways that data takes, from the farthest to the nearest. They are the kinds of ipusim/profile/traffic.py.

const WAY_COLOURS = {
  host: "var(--host)",
  "streaming memory": "var(--streaming)",
  links: "var(--link)",
  collectives: "var(--collectives)",
  exchange: "var(--exchange)",
  "within tiles": tint("var(--exchange)", 0.5),
};
