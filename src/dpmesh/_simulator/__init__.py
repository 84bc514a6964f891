"""The simulator runs the scheduler's core against sim engines in virtual time, for `dpctl simulate`."""
