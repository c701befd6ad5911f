"""`bcsdk bench BUNDLE`: all scenarios of one bundle, their limits, and their reports."""
