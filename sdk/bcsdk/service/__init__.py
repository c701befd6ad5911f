"""What `bcsdk serve` and `bcsdk listen` share: their address, audit log and model reloading."""
