"""The lengths of periods of time."""

HOUR_S = 3600
DAY_S = 24 * HOUR_S
WEEK_S = 7 * DAY_S
HOUR_MS = 1000 * HOUR_S
HOURS_A_YEAR = 8760
HOURS_A_MONTH = HOURS_A_YEAR // 12  # as the clouds bill it
