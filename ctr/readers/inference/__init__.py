"""Works out a schema from a sample of rows: the kind of each column, the event's time and the group."""
