"""Works out a schema from the first rows: the kind of each column, the event's time and the group."""
