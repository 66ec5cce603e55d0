from ipusim.dtypes import Ints

class Placer:
    def __init__(
        self,
        orders: Ints,
        table: Ints,
        column_of: Ints,
        addresses: Ints,
        numbers: Ints,
        constraints: tuple[Ints, Ints, Ints],
        regions: tuple[int, int, int],
    ) -> None: ...
    def place(self, tile: int) -> int: ...
