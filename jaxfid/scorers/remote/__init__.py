"""Models behind an API. What only a call needs, such as an SDK, is imported by the first call.

`scorer.RemoteScorer` stands on three layers. A `readers.LabelReader` says which requests a variant
needs, and reads its score from their replies. The `client.Client` gets each reply once, within the
budget. A `provider.Provider` is one wire format.
"""
