# The layouts that eventcap recognises. Each entry could be a --layout file of its own (see docs/data.md).
# The first one that fits a file is used. A field that a layout leaves out is found by its name, under `names`.
layouts:
  # JSON objects
  corrected_captions:  # `caption`'s file, once people have corrected some of its videos
    when: type(results) == 'object' && type(model_labelled) == 'object' && external_data
    videos: >-
      [entries(results), entries(durations)[].{_key: _key, duration: _value},
      entries(model_labelled)[].{_key: _key, model_labelled: _value},
      entries(drafts)[].{_key: _key, drafts: _value}][]
    model_labelled: model_labelled
    drafts: drafts
  challenge:  # the ActivityNet challenge's predictions, which `predict` and `caption` write
    when: contains(['object', 'array'], type(results)) && results.timestamps == null
    videos: "[entries(results), entries(durations)[].{_key: _key, duration: _value}][]"
    model_labelled: true
  challenge_without_results:
    when: type(version) == 'string' && !id || external_data
    videos: without(@, '^(version|external_data)$')
    model_labelled: true
  youcook2:  # also COIN, and ActivityNet's action labels
    when: type(database) == 'object' && !(database.duration)
    videos: database
    id: _key
    unique: true
  msrvtt:
    when: >-
      type(videos) == 'array' &&
      (sentences || !without(videos[0], '^(id|video_id|split|url|category|start time|end time)$'))
    videos: "[videos, sentences || values(without(@, '^videos$'))[?type(@) == 'array'][]][]"
    duration: '["start time", "end time"]'
    clips: true
  tacos:
    when: "*|[?fps && num_frames && !duration && map(&floor(@), timestamps[]) == timestamps[]]"
    id: _key
    unit: frames
    duration: fps && num_frames && divide(num_frames, fps)
  activitynet:
    when: "*|[?timestamps || sentences && type(sentences[0]) != 'object']"
    id: _key || _value
    times: timestamps
    model_labelled: model_labelled || confidences != null  # a model gave the times, as in `align`'s files
    drafts: "!checked && drafts"
    unique: true
  chapters_by_time:  # {id: {"chapters": {"00:01:10": title}}}
    when: "[@, *][] | [?type(chapters) == 'object' && type(values(chapters)[0]) == 'string']"
    events: chapters
    start: _key
  hirest:
    when: "*.*[] | [?v_duration && steps != null]"
    videos: map(&entries(@), values(@))[]
    id: _key
    duration: v_duration
    events: steps
    times: absolute_bounds
    ignore: [bounds]

  # Lists of records
  yt_dlp:
    when: "[@][] | [?extractor || webpage_url || formats]"
    id: id
    events: chapters
    ignore: ["*"]
  vatex:
    when: "[?enCap || chCap || keys(@) == ['videoID']]"
    id: videoID
    caption: {en: enCap, zh: chCap}
    duration: find(videoID, '_(\d{6})_(\d{6})$')
    clips: true
    unique: true
  msvd:  # Start and End say where the clip was cut from a longer video
    when: "[?VideoID && Start != null && End != null && Language && (WorkerID || Source || AnnotationTime)]"
    videos: "[?find(Language, '(?i)^english')]"
    id: join('_', [VideoID, to_string(floor(to_number(Start))), to_string(floor(to_number(End)))])
    duration: "[Start, End]"
    ignore: [AnnotationTime]
  vitt:
    when: "[@][] | [?annotations[0].tag != null && annotations[0].timestamp != null]"
    unit: milliseconds
  tvc:
    when: "[@][] | [?descs && ts]"
    caption: descs[].desc
  didemo:  # several annotators each choose a first and a last chunk of 5 seconds
    when: "[?num_segments && times]"
    times: most_common(times) | [@[0], sum([@[1], `1`])]
    unit: 5
  moment_detr:  # the first window is the best
    when: "[@][] | [?pred_relevant_windows]"
    times: pred_relevant_windows[0][:2]
    confidence: pred_relevant_windows[0][2]
  label_studio_timeline:  # frames count from 1, and the export leaves out the frame rate
    when: "[@][].annotations[].result[].value.ranges"
    id: &label_studio_id >-
      find(data.video || data.video_url || data.audio || video || video_url || audio || values(data)[0],
      '(?:[0-9a-f]{8}-(?![0-9a-f]{4}-))?([^/=]+?)(?:\.\w+)?(?:\?[^/]*)?$')
    events: annotations[?!was_cancelled].result[].value | [?ranges]
    times: ranges[].[sum([start, `-1`]), end]
    caption: timelinelabels[0]
    unit: frames
    ignore: ["*"]
  label_studio:  # a region's typed text is taken in place of its label
    when: "[@][] | [?data && type(annotations) == 'array' && (!annotations || annotations[0].result != null)]"
    id: *label_studio_id
    events: >-
      annotations[?!was_cancelled].result[] | [[?value.text], [?!(value.text)]][]
      | distinct([?value.start != null || value.end], &[id || value, value.start, value.end])
      || [?value.text || value.sequence] | [].value
    caption: text || labels || choices
    ignore: [data, meta, drafts, predictions, annotations, comment_authors]
  label_studio_min:
    when: "[?annotation_id && contains(keys(@), 'lead_time') && values(@)[] | [?start != null]]"
    id: *label_studio_id
    events: values(@)[] | [?start != null]
  via:
    when: "[?file_list && metadata]"
    id: from_json(file_list)[0]
    times: from_json(temporal_coordinates) || [temporal_segment_start, temporal_segment_end]
    caption: values(from_json(metadata))
  elan:  # the column of captions is named after its tier
    when: >-
      keys([0])[?find(@, '(?i)^begin time - ')] &&
      length(without([0], '(?i)^(begin time|end time|duration|file|tier|participant|annotator|_line)')) == `1`
    caption: values(without(@, '(?i)^(begin time|end time|duration|file|tier|participant|annotator|_line)'))[0]
    ignore: ["*"]

  # Whatever else names its fields in the usual ways: QVHighlights, TVR, EPIC-Kitchens, YouMakeup and more
  table: {}

  # Text without a header
  tgif:
    pattern: >-
      "?(?i:https?)://\S+?/(?P<id>[^/\s]+)\.(?i:gif)(\?[^\s,;"]*)?"?[ ]*(([\t,;])[ ]*(?P<caption>"([^"]|"")*"|((?!\4).)*))?[\s,;]*
    clips: true
  charades_sta:  # also UCA
    pattern: '(?P<id>\S+)\s+(?P<start>-?[\d:.,]+)\s+(?P<end>[\d:.,]+)\s*##\s*(?P<caption>.*)'
  elan_without_header:  # tier, participant, each time in up to three forms, and the annotation
    pattern: >-
      (?=.*\t\t|(?:.*\t[\d:.]+){3}|.*\t[\d:.]+\t\D)[^\t]*[^\t\d:.][^\t]*\t([^\t\d][^\t]*\t|\t)?(?P<start>(\d+:\d+:)?\d+\.\d+)(?(3)(\t[\d.]+)*|(\t\d+)?)\t(?P<end>(?(3)\d+:\d+:)\d+\.\d+)(\t[\d:.]+)*(\t(?P<caption>[^\t]*))?(\t(?P<id>[^\t]+)\.eaf(\t.*)?)?
    skip: '"?#.*'
  audacity:
    pattern: '(?P<start>\d+([.,]\d+)?)\t(?P<end>\d+([.,]\d+)?)\t(?P<caption>[^\t]*[^\t\d.,:][^\t]*)'
  chapters:  # as typed under a video: "0:45 Framing", "2. (0:45) - Framing" or "0:45-3:20 Framing"
    pattern: >-
      (\d+[.)]\s+)?\W*?(?P<start>\d+(:\d\d){1,2}(\.\d+)?)([\s,;~–—>-]+(to\s+)?(?P<end>\d+(:\d\d){1,2}(\.\d+)?))?(?![.:,]?\d)[\s)\]:|,;.–—-]*+(?P<caption>[^\t]+)
    skip: &prose (?!.*\d:\d\d).*
  chapters_with_time_last:
    pattern: '(\d+[.)]\s+)?(?P<caption>((?!\d:\d\d)[^\t])+?)[\s:|–—-]*[\s(\[](?P<start>\d+(:\d\d){1,2})[)\]]?'
    skip: *prose
  id_and_sentence:  # LSMDC has four times in between, which say where the clip lies in its film
    pattern: '(?P<id>\S+|[^\t]+\.\w{2,4}) *(\t\d\d\.\d\d\.\d\d\.\d+)*\t(?P<caption>(?=.*[^\W\d])(?!\S*(://|_\d|\.\w{3}$)\S*$|.*\d:\d\d\s*-)[^\t]+)'
    clips: true
  ids:
    pattern: '(?P<id>[^\s,;|<\x00]+)'

# Each field's usual names, in lower case without spaces or punctuation. An earlier one wins.
names:
  id: [video, videoid, video(name|file|filename), vid, vidname, "clip(id|name)?", "file(name)?",
       imageid, (video|file)path, (youtube|yt)id, videouid, _key, id]
  duration: ["video(duration|length)(in)?(s|secs?|seconds?|hhmmss|mmss)?",
             "duration(in)?(s|secs?|seconds?|hhmmss|mmss)?"]
  split: [split, subset]
  fps: [fps, framerate]
  model_labelled: ["modellabell?ed"]
  events: ["annotations?", events, chapters, "steps?", segments, captions, sentences, clips, "predictions?",
           proposals, videos, data, _value]
  start: ["(start|begin|star)(time|timestamp)?(in)?(s|secs?|seconds|hhmmss|mmss|hhmmssms|ssmsec)?",
          "(start|begin)(time)?(in)?(ms|msec|millis|milliseconds)", "(start|begin)frame"]
  end: ["(end|stop)(time|timestamp)?(in)?(s|secs?|seconds|hhmmss|mmss|hhmmssms|ssmsec)?",
        "(end|stop)(time)?(in)?(ms|msec|millis|milliseconds)", "(end|stop)frame"]
  length: [duration]  # of an event inside a video's record
  times: ["timestamps?", "segments?", relevantwindows, ts, "spans?", time]
  caption: ["captions?", "sentences?", description, "(caption)?text", narration, query, desc, _value]
  label: ["labels?", tag, "(chapter)?title", chapter, heading, annotation]  # a caption, but only beside times
  confidence: [confidence, proposalscore, score]
