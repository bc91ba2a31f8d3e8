# Rows of a photo's path under `root`, and its person.
defaults:
  - folder
  - _self_

list: ???
