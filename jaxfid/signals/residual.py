"""The final residual, and its change under an edit. v is the readout direction."""

from jaxfid.core import Metric, Signal

DELTA_NORM = Signal("delta_norm", "variant", metric="mag", title="size of internal change")
#: `cross_align_abs` was released with the signed cosine.
ALIGNMENT = Signal(
    "alignment", "variant", metric="align", title="direction of internal change", keeps_sign=True
)
#: The residual along v, and the length of v.
PROJECTION = Signal("projection", "variant")
DIRECTION_NORM = Signal("direction_norm", "variant")
#: The change along v, split into the residual's move and the change of the final norm's scale.
DIRECT = Signal("direct", "variant")
INDIRECT = Signal("indirect", "variant")
RESIDUAL = Signal("residual", "variant", "residuals")

SIGNALS = [DELTA_NORM, ALIGNMENT, PROJECTION, DIRECTION_NORM, DIRECT, INDIRECT, RESIDUAL]

MAG = Metric(DELTA_NORM, DELTA_NORM)
ALIGN = Metric(ALIGNMENT, ALIGNMENT)
