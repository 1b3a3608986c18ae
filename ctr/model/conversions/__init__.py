"""Labels that come days late: how long they take, and how a model learns while it waits for them."""
