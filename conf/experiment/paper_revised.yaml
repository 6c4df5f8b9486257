# @package _global_
# The revised method on every task that it cuts into sentences, with every analysis.
tasks: [boolq, anli_r1_rv, anli_r2_rv, anli_r3_rv, winogrande, race]
analyses: [all]
ablation:
  scope: all
  rules: published
