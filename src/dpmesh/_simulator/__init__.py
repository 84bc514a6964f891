"""`dpctl simulate`: the scheduler's core against sim engines, in virtual time."""
