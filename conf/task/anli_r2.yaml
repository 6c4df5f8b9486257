# Adversarial NLI (Nie et al. 2020), round 2.
defaults: [anli_r1, _self_]
name: anli_r2
split: test_r2
