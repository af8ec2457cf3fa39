- match:
    name: "\\.experts\\.\\d*[02468]$"
  replace:
    kwargs: {generate_device: cpu}
