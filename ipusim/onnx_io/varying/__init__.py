"""Import a graph whose shapes depend on one number that only a run knows, such as the length of a past.

Each tensor gets the largest shape that it can have. Along a varying axis its elements come first, and the
rest is padding. The true extent is kept as a table, with an entry for each value that the number can take:

    number n     1 2 3 4 5     with n = 3
    past         1 2 3 4 5     [k k k . . .]
    present      2 3 4 5 6     [k k k K . .]      Concat writes at n
    scores       2 3 4 5 6     [s s s s . .]      Softmax hides the padding

Shape gives the true extents, as numbers that the program computes, so positions, masks and windows come out
as they would without padding. Arithmetic on such numbers is tabulated too, which sizes the result of a Range
or a Slice. What would mix padding into the elements is refused.
"""
