"""Reading a history as a researcher does: tables, single versions, bisection, and a page about the run."""
