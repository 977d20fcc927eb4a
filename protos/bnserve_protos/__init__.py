"""The wire contract, `bnserve.v1`, and the code that both of its ends share."""
