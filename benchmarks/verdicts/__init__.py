"""Judging the diagnosis: does it name the cost that py-spy finds, and does its advice keep its promises?"""
