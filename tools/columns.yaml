# What each table's columns hold. `make docs` writes docs/outputs.md from this, and the tests fail
# if a run writes a column that is not here. <NAME> stands for any text.
In any table:
  about: These columns mean the same wherever they stand.
  task, model, row, id: The task; the model, as you typed it; the data row, from 0; and its name under `task.id`.
  surrogate, candidate, target, level: The two models that are compared, and the audit's level.
  metric, statistic: What is compared, and by which statistic, as in fidelity.csv.
  value, r: The estimate, and the signed correlation behind it.
  lo, hi, <column>_lo, <column>_hi: The 95% interval of the value, or of that column.
  n, prompts, coverage: The values that were used, the prompts that they come from, and their share of all.
  reason, note: Why a value is null.

prompts.parquet:
  about: A line for each model and prompt.
  messages, tools, options: The conversation, its tools and its own options, as JSON.
  system, user, answer: The last message of each role, and the true answer.
  response, reasoning, prefill, cut_short: The reply's given or generated parts, and whether generation hit its limit.
  log_odds: The number that is explained. Under other readouts it is an expected score or a log-probability.
  log_odds_bounded: The same, with each label that an API did not list at its bound.
  log_prob_<label>, label_mass: Each label's log-probability, and the probability of all together. Options are `option_0` and so on.
  chosen: The likeliest label, or the commonest in sampled replies.
  explained, expected: The label that `readout=choice` explains, and the score under `readout=expected`.
  count_<label>, unlabelled, sampled_answer: The counts of sampled replies, and their smoothed log-odds.
  fit_r2: Under `subsets`, the fit's R² on variants that it did not see.

segments.parquet:
  about: A line for each model and segment. Each entry of `signals` adds a column of its name.
  turn, role: The index and role of its message.
  ordinal, count: Its number among the row's segments of that role, and how many those are.
  start, end, text: Its span in the message, in characters.
  field, item, block: The column that it came from, its place in a list, and the document, heading or tool that holds it.
  attribution, attribution_bounded: "`log_odds` with the segment minus that without. Under `subsets` it is fitted, and under `search` it is null unless the segment was deleted alone."
  effect, effect_low, effect_high: An event's probability with the segment minus that without, and its 95% interval.
  explained, change_<label>: With three or more labels, the one that `attribution` or `sampled_change` is of, and the fall in each label's log-probability.
  count_<label>, unlabelled, sampled_change: The counts of sampled replies without the segment, and the fall in `sampled_answer`.
  delta_norm, alignment: How far the final residual moves, and the cosine of that move with the labels' direction.
  attention_mean, attention_max, attention_rollout: The attention that its tokens get.
  gradient, attention_gradient, integrated_gradient, patching: "[The costlier signals](internals.md). `patching` is a list, by depth."
  integrated_change, integrated_gap, integrated_steps: The change in log-odds along the path, how far the parts miss it, and the gradients taken.

sources.parquet:
  about: A line for each model, sentence of a response, and segment.
  like: segments.parquet
  sentence, sentence_start, sentence_end, sentence_text: The sentence's number, span and text.
  sentence_log_prob, attribution: Its log-probability, and how far that falls without the segment.

recurring.csv:
  about: From `explain`, a line for each text that stands in several prompts.
  role, text, rows, measured: The text, the rows that hold it, and those in which it was deleted alone.
  source_in, mean_size, unit: The rows in which it is a source, and its mean size there.

fidelity.csv, fields.csv:
  about: A line for each ordered pair of models, metric and statistic. fields.csv has attribution fidelity within each field.
  metric: >-
    `pred` compares log-odds, and `attr` attributions. `attr_sentence` is for a response's sentences,
    and `sampled_pred` and `sampled_attr` for counts of replies. `mag`, `align`, `attn_mean`, `attn_max`,
    `attn_rollout` and any added signal compare internals. `cross_NAME` sets the surrogate's signal
    against the target's attributions, and `cross_NAME_abs` against their size.
  statistic: "`r2`, `r`, `spearman` or `nrmse`; or `rv`, with three or more labels."
  bounded, bounded_n: The value again, with unlisted labels at their bound.
  field: The column that the segments came from.
  job, <section>.<setting>: In a sweep's own folder, the job and each swept setting. One that is named like a column becomes `swept.NAME`.

tasks.csv:
  about: The paper's table. `value` is the median over pairs of models.
  group, pairs: The kind of pair, such as `open to closed`, and how many there are.
  lowest, highest, least_coverage: The extreme pairs' values, and the lowest coverage.

claims.csv:
  about: A line for each of the paper's claims and each task.
  claim, section, statement, paper: The claim, and the paper's figure.
  rule, found, margin: How jaxfid tests it, what it found, and how far that lies on the claim's side.
  outcome: "`borne out` if the margin's whole interval is above 0. Otherwise `not borne out`, `undecided` or `not tested by this run`."

verdict.csv:  # Its columns are described in jaxfid/report/columns.py.
  about: An audit's line for each level and candidate. Unlike in fidelity.csv, `value` leaves out the text that many prompts share.
  like: top.csv

top.csv:
  about: How well each candidate finds the segment that moves the target most.
  top1, top3, top3_prompts: The share of prompts on which that is the candidate's first, or among its first three. The second counts only prompts with more than three segments.
  rule, top1_baseline, top3_baseline, top1_chance: The best rule with no model, its shares, and that of a guess.
  gain, beats_baseline: The candidate's lead over that rule, and whether it is surely above 0.
  fidelity, within, fidelity_baseline, within_baseline: The fidelity, the same within each prompt, and the baseline's.
  without: The kind of segment that this line leaves out, since it is so often on top.
  unanswered: The prompts on which the candidate lacks a value.

breakdown.csv:
  about: Fidelity by the columns of `audit.by`, the target's confidence and the prompt's fields.
  like: verdict.csv
  by, group, in_group: The column, its value, and the prompts that have it.

drivers.csv:
  about: Which kinds of text move the target.
  kind, name, segments, share_of_segments: A field, role, recurring text or end of the prompt, and how many segments it has.
  share, candidate_share: Its share of the target's absolute attributions, and of the best candidate's.
  top_share, mean_size, mean_effect: How often it is on top, and its mean attribution without and with the sign.

change.csv:
  about: The differences from `audit.earlier`, on the prompts that both audits have.
  figure, earlier_candidate: What is compared, and with whom.
  earlier, now, difference, change: The two values, and whether that is `better`, `worse` or `unclear`.

accuracy.csv, confusion.csv:
  about: The labels that an audit's models give.
  accuracy: The share of true answers that a model gives.
  target_label, candidate_label: Two labels that were given to the same prompts.

stopping.csv:
  about: A line for each look under `audit.until=settled`.
  round, open, stretch: The look, the outcomes still undecided, and how much its intervals were widened.

sampling.csv:
  about: A line for each model that gives only text.
  replies, depth: The replies for each variant, and the labelled ones that 95% of variants reach.
  variants, saturated_variants, saturated_at_half: All variants, those whose replies all agree, and how many would with half the replies.
  unlabelled_replies, unusable_variants: The replies with no label, and the variants left with too few.
  edits, silent_edits, noise_share: All edits, those that show no change, and the share of the variation that is chance.

estimates.parquet, stand_in.parquet:
  about: A stand-in's estimates for new rows, and for the audit's own from a fit that did not see them.
  like: segments.parquet
  predicted, actual: The estimated attribution, and the measured one.
  top, dominant: Whether it is the prompt's largest, or of the kind that is left aside since it usually is.
  calls, <column>_no_call: Whether the target was called, and each column without that call.
  trusted, trusted_overall, familiar: Always false.

stand_in.csv:
  about: How good the stand-in is on held-out prompts.
  predictor, calls, models: The stand-in, the best single model or no model; with one call or none.
  r2, lead: The variance explained, and the stand-in's lead over this line.
  coverage, covered_prompts, covered, half_width: What was asked of the intervals, the shares of prompts and of values that they held, and their size.
  top1, dominant: How often `top` is right, and the kind that it leaves aside.
  covered_prompts_wrong, top1_wrong: The same where the target's answer is wrong.
  precision, trusted_<column>: Empty or 0.

conditions.parquet, optimisation.csv:
  about: From the system-prompt experiment.
  like: prompts.parquet
  condition, shift: The system prompt's name, and the log-odds under it minus those under the task's own.
  node, parent, accepted, accuracy, text: Each prompt that GEPA tried, and its validation accuracy.

bench.csv:
  about: A line for each workload and method that the benchmark timed.
  workload, unit, method, dtype, device, chunk, attention, ablations: What was timed.
  seconds, cpu_seconds, ablations_per_second, tree_tokens_per_second: The median round.
  jaxfid_speedup, interleaved: This method's time divided by jaxfid's, and whether they took turns.
  matmul_gflops, share_of_ceiling: The device's best rate for matrix products, and the share that was reached.
  largest_difference, agrees: Against jaxfid's answers. The limit is 0.001 in float32, and 0.5 in bfloat16.
  float32_error, next_token_float32_error: The largest difference from float32, over all answers and for the next token alone.
  tree_tokens, padding, shapes, dispatches, compilations, compile_seconds, peak_memory_gb: The work that jaxfid did.
  main_thread_seconds, python_seconds, tokenising_seconds, main_thread_ratio, python_ratio: For `host`, the CPU time of the main thread, of all Python threads and of tokenising alone; and the first two divided by the third.
