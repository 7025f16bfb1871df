
-- Takes the news that came after the number ARGV[1], oldest first, and then adds ARGV[2] unless it is empty.
-- KEYS[1] is a list. Each element is its own number, the number of the one before it, and the news.
-- Returns the latest number, 1 if some news is no longer there, and the news.

local key, cursor, KEPT = KEYS[1], tonumber(ARGV[1]), 256
-- The answer shares a connection with decisions, so it takes only so many bytes of the newest news.
local news, latest, reached, room = {}, 0, 0, 256 * 1024
for index = -1, -KEPT, -1 do
  local element = redis.call("LINDEX", key, index)
  if not element then
    break
  end
  local number, before = struct.unpack(">I7I7", element)
  latest, reached = math.max(latest, number), number
  room = room - #element
  if number <= cursor or room < 0 then
    break
  end
  table.insert(news, 1, string.sub(element, 15))
  reached = before
end

if ARGV[2] ~= "" then
  local number = math.max(now, latest + 1, cursor + 1)
  redis.call("RPUSH", key, struct.pack(">I7I7", number, latest) .. ARGV[2])
  redis.call("LTRIM", key, -KEPT, "-1")
  latest = number
end
redis.call("PEXPIRE", key, "3600000")
return { latest, reached == cursor and 0 or 1, news }
