defaults:
  - arcface
  - _self_

sub_centres: 3
