"""Makes compiled code raise the errors that eager raises, by asking eager."""
