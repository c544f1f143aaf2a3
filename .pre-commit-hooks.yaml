# Each run reads the whole project, so the file list must not be split between parallel runs.
- id: ddpmigrate
  name: ddpmigrate check
  description: Find DataParallel, apex and mistakes in DDP training code.
  entry: ddpmigrate check
  language: python
  types_or: [python, jupyter]
  require_serial: true
- id: ddpmigrate-rewrite
  name: ddpmigrate rewrite
  description: Migrate or repair the training programs that the commit touches.
  entry: ddpmigrate rewrite
  language: python
  types: [python]
  require_serial: true
