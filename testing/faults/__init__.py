"""Tools that inject faults into real servers, and checkers of what their clients then saw."""
