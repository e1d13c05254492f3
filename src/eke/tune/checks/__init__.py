"""Checks a candidate's memory and answers, and the machine's state while it ran."""
