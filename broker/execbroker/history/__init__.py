"""Past sessions as evidence: rules learned from their logs, and rules tried against them."""
