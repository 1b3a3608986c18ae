-- How much each article is being shown, up to each row's own time and with no labels.
-- The activity is that of both files, for the rows of one: run.sh sets the variable `part`.
-- A row that is served must bring these columns too, from counters of your own.
WITH log AS (
    SELECT 'train' AS part, row_number() OVER () AS line, * FROM 'train.csv'
    UNION ALL BY NAME
    SELECT 'test' AS part, row_number() OVER () AS line, * FROM 'test.csv'
),
activity AS (
    SELECT
        *,
        count(*) OVER (article RANGE INTERVAL 1 HOUR PRECEDING EXCLUDE GROUP) AS shown_last_hour,
        count(*) OVER (article RANGE INTERVAL 1 DAY PRECEDING EXCLUDE GROUP) AS shown_last_day,
        epoch(time - min(time) OVER (PARTITION BY article_id)) / 3600 AS hours_old,
        count(*) OVER (PARTITION BY article_id, user_id ORDER BY time RANGE UNBOUNDED PRECEDING EXCLUDE GROUP)
            AS shown_to_user
    FROM log
    WINDOW article AS (PARTITION BY article_id ORDER BY time)
)
SELECT * EXCLUDE (part, line) FROM activity WHERE part = getvariable('part') ORDER BY line
