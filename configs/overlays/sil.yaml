data:
  replay: {}
