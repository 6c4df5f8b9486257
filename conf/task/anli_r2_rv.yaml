# ANLI round 2 as the revised paper reads it: RV over all three labels.
defaults: [anli_r2, _self_]
readout: labels
