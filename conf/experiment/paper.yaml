# @package _global_
# Every task and analysis of the paper, in one report.
tasks: [boolq, anli_r1, anli_r2, anli_r3, winogrande, lambada, race]
analyses: [all]
