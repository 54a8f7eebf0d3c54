"""The implementations of attention, behind one protocol (`spec.Backend`), and the choice among them (`plans`)."""
