# Every key and its default stands in jaxfid/config/; `jaxfid --help` prints them.
defaults:
  - defaults
  - task: reviews
  - _self_

hydra:
  job:
    name: jaxfid
  run:
    dir: outputs/runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
  job_logging:
    formatters:
      plain:
        format: "%(message)s"
    handlers:
      console:
        formatter: plain
        stream: ext://sys.stderr
    root:
      level: WARNING
    loggers:
      jaxfid:
        level: INFO
      absl:
        level: ERROR
  help:
    app_name: jaxfid
    header: "jaxfid measures whether open language models can explain closed ones.\n"
    footer: "Add -m to sweep over values, such as ablation.unit=sentence,word.\n"
    template: |
      ${hydra.help.header}
        jaxfid                                    two small models on the shipped reviews
        jaxfid +experiment=boolq_word             a preset
        jaxfid task=custom task.path=FILE 'task.template=Review: {text}' \
            'task.labels=[good,bad]' 'models=[A,B]' target=B      an audit of your prompts

      command= is run, check, compare, apply, bench, convert or export.
      A model is a preset, a hub id, a folder, hf:ID or published:NAME; or an API's:
      openai:NAME, azure:DEPLOYMENT, anthropic:NAME or gemini:NAME.

      == Presets: +experiment=NAME, +pool=NAME, task=NAME, models=[NAME] ==

      $APP_CONFIG_GROUPS
      == Settings: KEY=VALUE ==

      $CONFIG
      ${hydra.help.footer}
