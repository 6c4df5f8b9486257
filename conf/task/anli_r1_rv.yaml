# ANLI round 1 as the revised paper reads it: RV over all three labels.
defaults: [anli_r1, _self_]
readout: labels
