-- Impressions, clicks and side tables to one row for each impression. In the folder of the four files:
--
--   ctr train clicks.sql --label click -o model.ctr
--
-- A row that is served must bring advertiser, category, price and segment: the model does no look-ups.
SELECT
    EXISTS (
        FROM 'clicks.csv' AS clicks
        WHERE clicks.impression_id = shown.impression_id
          AND clicks.time BETWEEN shown.time AND shown.time + INTERVAL 30 MINUTE
    ) AS click,
    shown.time, shown.site, shown.user_id, shown.ad_id,
    ads.advertiser, ads.category, ads.price,
    users.segment
FROM 'impressions.csv' AS shown
LEFT JOIN 'ads.csv' AS ads USING (ad_id)
-- The user as they were at the time. Their latest row would tell of what they did later.
ASOF LEFT JOIN 'users.csv' AS users ON users.user_id = shown.user_id AND users.since <= shown.time
-- The last half hour's clicks have yet to come.
WHERE shown.time <= (SELECT max(time) FROM 'impressions.csv') - INTERVAL 30 MINUTE
ORDER BY shown.time, shown.impression_id
