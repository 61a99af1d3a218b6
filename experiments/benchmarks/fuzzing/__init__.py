"""The targets of fuzz.py. Each is a module with two functions.

`cases()` is a Hypothesis strategy for inputs, each a dict of plain values. `check(**case)` returns True if the parser
gave a result, and False if it refused the input in the way that it should. Any exception is a failure.
"""

TARGETS = ["rows", "replies", "tool_calls", "answers", "configs"]
