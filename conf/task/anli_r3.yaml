# Adversarial NLI (Nie et al. 2020), round 3.
defaults: [anli_r1, _self_]
name: anli_r3
split: test_r3
