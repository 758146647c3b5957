"""`bench` measures a server, and `tune` finds faster flags by measuring one launch after another.

A *Meter* times streamed *Replies*. A *Round* is some requests sent at once, and a *Row* is several Rounds at one prompt
length and concurrency. *Changes* map flags to values. A *Trial* is one set of Changes, and each of its launches gives a
*Measurement*. The search is told of Measurements and nothing else, so a stored list of them resumes it.

`speeds`, `noise`, `sanity`, `search` and `tries` are pure. A gain is claimed only on launches that played no part in
choosing the winner. The config is changed only by `editing`, which reads the result back before it writes.

This package knows no engine's flags: candidates come from `Engine.knobs` or from the operator.
"""
