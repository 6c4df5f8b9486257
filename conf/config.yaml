# Every key and its default stands in jaxfid/config/; `jaxfid --help` prints them.
defaults:
  - defaults
  - task: reviews
  - _self_
  - override hydra/job_logging: stdout

hydra:
  job:
    name: jaxfid
  # manifest.json holds the settings, and only `out`, `store` and the cache are written to.
  output_subdir: null
  run:
    dir: ${out_or:outputs/runs/${now:%Y-%m-%d_%H-%M-%S_%f}}
  sweep:
    dir: ${out_or:outputs/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}}
    subdir: ${hydra.job.num}
  callbacks:
    sweep:
      _target_: jaxfid.cli.sweep.Begin
  job_logging:
    formatters:
      simple:
        class: jaxfid.cli.entry.Escaping
    handlers:
      console:
        stream: ext://sys.stderr
    root:
      level: WARNING
    loggers:
      jaxfid:
        level: INFO
      absl:
        level: ERROR
  hydra_logging:
    formatters:
      simple:
        class: jaxfid.cli.entry.Escaping
  help:
    app_name: jaxfid
    header: "jaxfid measures whether open language models can explain closed ones.\n"
    footer: "Add -m to sweep over values, such as ablation.unit=sentence,word.\n"
    template: |
      ${hydra.help.header}
        jaxfid explain log.jsonl                  why did the model say that?
        jaxfid                                    two small models on the shipped reviews
        jaxfid +experiment=boolq_word             a preset
        jaxfid task=custom task.path=FILE 'task.template=Review: {text}' \
            'task.labels=[good,bad]' 'models=[A,B]' target=B      an audit of your prompts

      jaxfid COMMAND [FILE] KEY=VALUE ... is short for command=COMMAND task.path=FILE.
      The commands are explain, run, check, compare, apply, bench, convert and export.
      A model is a preset, a hub id, a folder, hf:ID or published:NAME; or an API's:
      openai:NAME, azure:DEPLOYMENT, anthropic:NAME or gemini:NAME.

      == Presets: +experiment=NAME, +pool=NAME, task=NAME, models=[NAME] ==

      $APP_CONFIG_GROUPS
      == Settings: KEY=VALUE ==

      $CONFIG
      ${hydra.help.footer}
