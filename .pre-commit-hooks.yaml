- id: fleet-check
  name: no new uses of the old system
  description: Fails if what is staged brings a new use of a target, or undoes a stage.
  entry: fleet check --staged
  language: python
  pass_filenames: false
  always_run: true
