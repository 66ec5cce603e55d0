"""Let ops write their result over an operand that nothing needs any more."""
