"""Reading what earlier releases stored. Format 1 is that of version 0.1.0.

The layers keep three kinds elsewhere: `prepare.migrations` has those of data/ that read audio or
tokens, `files.signatures` recognises files without a ledger, and shared/conf/former/ holds configs.
"""
