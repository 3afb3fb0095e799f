# Every Hydra app in the environment sees conf/public, so it holds this group and nothing else.
# docs/configuration.md describes the keys.
defaults:
  - /optracker_settings@_here_  # each field of optracker.settings.Settings, with its default
  - _self_

_target_: optracker.OpTrackerCallback

blacklist:
  ops: []
  modules: []
