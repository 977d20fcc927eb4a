"""The sessions as calls see and change them: lookups, updates, sync rounds and receipts."""
