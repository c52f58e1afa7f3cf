"""Accuracy benchmark: compares fleet's results on past commits with what each project's team did afterwards."""
