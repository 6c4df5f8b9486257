# ANLI round 3 as the revised paper reads it: RV over all three labels.
defaults: [anli_r3, _self_]
readout: labels
