"""Would a chip that does not exist run BERT faster than a Bow, and which of its changes would matter?"""

from pathlib import Path

import ipusim

wide = ipusim.Target.load(Path(__file__).with_suffix(".toml"))
chips = {
    "bow": ipusim.Target.load("bow"),
    "wide": wide,
    "wide, with Bow's exchange": ipusim.Target.load(wide, exchange_bytes_per_cycle=4),
    "wide, with Bow's AMP": ipusim.Target.load(wide, amp_units_half_partials=16),
}
for name, chip in chips.items():
    model = ipusim.compile(
        "example:bert-base", target=chip, dims={"batch": 8}, precision="half", partials="half"
    )
    profile = model.profile()
    exchanging = profile.cycles.exchange / profile.cycles.total
    print(f"{name:<26} {8 / profile.seconds:6.0f} sequences/s, {exchanging:.0%} in exchange")
