"""Models behind an API. The SDKs are imported only when a call has to be made.

`scorer.RemoteScorer` stands on three layers. A `readers.LabelReader` says which requests a variant
needs, and reads its score from their replies. The `client.Client` gets each reply once, within the
budget. A `provider.Provider` is one wire format.
"""
