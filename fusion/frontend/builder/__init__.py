"""The front end with nvFuser's interface: `FusionDefinition`, its ops, and manual scheduling."""
