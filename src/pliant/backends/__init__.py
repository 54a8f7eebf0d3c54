"""The implementations of attention, behind one protocol (`problem.Backend`), and the choice among them (`dispatch`)."""
