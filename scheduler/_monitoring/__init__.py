"""Works out what operators see: status, rates, events and the record of requests."""
