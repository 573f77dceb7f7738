"""The panel: a fixed set of small streams in every modality, on whose validation rows the defaults are chosen."""
