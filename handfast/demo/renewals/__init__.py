"""Renewals joins the other teams' answers into one package."""
