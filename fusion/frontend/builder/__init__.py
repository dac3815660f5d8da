"""The front end with nvFuser's interface: `FusionDefinition`, its ops, and manual scheduling.

Start at `definition`. Each call in a `with` block builds IR, returns a handle to it, and is logged in a `Recording`.
`execution` runs the finished recording.
"""
